"""A probabilistic sequence-to-sequence forecaster on the fused layers."""

from rnnfast.forecast.errors import DataError
from rnnfast.forecast.files.read import read_series
from rnnfast.forecast.forecaster import Forecaster
from rnnfast.forecast.model.network import Seq2Seq, gaussian_loss
from rnnfast.forecast.store import ModelFileError

__all__ = ["DataError", "Forecaster", "ModelFileError", "Seq2Seq", "gaussian_loss", "read_series"]
