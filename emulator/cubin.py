"""The two facts that the driver needs from a cubin: its architecture, and each kernel's registers."""

import struct

REGISTER_COUNT = 0x2F  # an attribute in .nv.info, whose value is (symbol, count)
SIZED = 4  # the format of an attribute whose last field is the length of a value that follows


def architecture(cubin):
    """(major, minor). ELF ABI version 8, from CUDA 12.8 on, moved it up by one byte of e_flags."""
    return divmod(cubin[48 + (cubin[8] >= 8)], 10)


def registers(cubin):
    """Registers per thread, by kernel name."""
    (table,), (count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HH", cubin, 60)
    headers = list(struct.iter_unpack("<I20xQQ24x", cubin[table : table + 64 * count]))

    def string(section, start):
        return section[start : section.index(0, start)].decode()

    contents = [cubin[start : start + size] for _, start, size in headers]
    sections = {string(contents[names], header[0]): data for header, data in zip(headers, contents, strict=True)}
    symbols = [string(sections[".strtab"], name) for (name,) in struct.iter_unpack("<I20x", sections[".symtab"])]
    info, position, counts = sections[".nv.info"], 0, {}
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        if attribute == REGISTER_COUNT:
            symbol, used = struct.unpack_from("<II", info, position + 4)
            counts[symbols[symbol]] = used
        position += 4 + size * (form == SIZED)
    return counts
