"""Parse PTX text into kernels: parameters, variables and a list of instructions."""

import re
from collections import ChainMap
from dataclasses import dataclass, field

from .errors import UnknownInstruction

NOISE = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\b[^\n]*|\.pragma[^;]*;", re.DOTALL | re.MULTILINE)
ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{")
STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]+);)")
INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)")
OPERAND = re.compile(r"\{[^}]*\}|[^,]+")
VARIABLE = re.compile(
    r"(?P<extern>\.extern\s+)?\.(?P<space>shared|local|global|const|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.[a-z](?P<bits>\d+)\s+(?:\.ptr\s*(?:\.[a-z]+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)"
    r"(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^;}]*))?"
)


@dataclass(eq=False)
class Register:
    size: int  # bytes; 0 for a predicate


@dataclass(eq=False)
class Variable:
    space: str
    size: int  # bytes; 0 for dynamic shared memory
    align: int
    item: int  # bytes per element
    values: str | None


@dataclass
class Instruction:
    line: int
    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    operands: list[str]
    names: ChainMap  # what is in scope: name -> Register, Variable, or a label's index in the instruction list


@dataclass(eq=False)
class Kernel:
    name: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # maxntid, reqntid, reqnctapercluster...
    variables: list[Variable] = field(default_factory=list)  # those that an instruction mentions
    instructions: list[Instruction] = field(default_factory=list)


def parse(ptx):
    """Return the kernels of a module, by name."""
    text = NOISE.sub(lambda match: "\n" * match[0].count("\n"), ptx)
    module = dict(_variable(match) for match in VARIABLE.finditer(text) if match["space"] not in ("local", "param"))
    return {entry[1]: _kernel(text, entry, module) for entry in ENTRY.finditer(text)}


def mentions(text):
    """The identifiers in a piece of an instruction."""
    return re.findall(r"[%$A-Za-z_][\w$]*", text)


def _variable(match):
    item = int(match["bits"]) // 8
    count = 0 if match["extern"] or match["count"] == "" else int(match["count"] or 1)
    return match["name"], Variable(match["space"], item * count, int(match["align"] or item), item, match["values"])


def _kernel(text, entry, module):
    parameters = dict(map(_variable, VARIABLE.finditer(entry[2])))
    directives = {
        name: tuple(map(int, re.findall(r"\d+", values))) for name, values in re.findall(r"\.(\w+)([^.]*)", entry[3])
    }
    kernel = Kernel(entry[1], list(parameters.values()), directives)
    names = ChainMap({}, parameters, module)
    position, line, counted = entry.end(), 1, 0
    while len(names.maps) > 2:
        match = STATEMENT.match(text, position)
        position, start = match.end(), match.start(match.lastgroup)
        line, counted = line + text.count("\n", counted, start), start
        if match["brace"]:
            names = names.new_child() if match["brace"] == "{" else names.parents
        elif match["label"]:
            names[match["label"]] = len(kernel.instructions)
        elif match["text"].startswith("."):
            names.update(_declare(match["text"], line))
        else:
            statement = " ".join(match["text"].split())
            guard, name, rest = INSTRUCTION.fullmatch(statement).groups()
            opcode, *modifiers = name.split(".")
            operands = OPERAND.findall(rest.replace(" ", ""))
            kernel.instructions.append(Instruction(line, statement, guard, opcode, modifiers, operands, names))
    used = (each.names.get(name) for each in kernel.instructions for name in mentions(" ".join(each.operands)))
    kernel.variables = list(dict.fromkeys(v for v in used if isinstance(v, Variable) and v.space != "param"))
    return kernel


def _declare(text, line):
    if match := re.fullmatch(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.DOTALL):
        size = int(match[1] or 0) // 8 * (2 if match[2] else 1)
        for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[3]):
            for suffix in range(int(count)) if count else [""]:
                yield f"{name}{suffix}", Register(size)
    elif match := VARIABLE.match(text):
        yield _variable(match)
    else:
        raise UnknownInstruction(f"unknown declaration at PTX line {line}: {text}")
