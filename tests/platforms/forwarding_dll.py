"""A 64-bit Windows library with no code, whose one function is another library's."""

import struct

_PAGE, _SECTOR = 0x1000, 0x200


def forwarding_dll(name, function, target):
    """The file's bytes. `target` is "library.function"."""
    texts = [text.encode() + b"\0" for text in (name, function, target)]
    addresses, names, ordinals, at_name = _PAGE + 40, _PAGE + 44, _PAGE + 48, _PAGE + 50
    at_function = at_name + len(texts[0])
    at_target = at_function + len(texts[1])  # An address inside the export table means a forward.
    exports = struct.pack("<12x7I", at_name, 1, 1, 1, addresses, names, ordinals)
    exports += struct.pack("<IIH", at_target, at_function, 0) + b"".join(texts)

    dos = struct.pack("<2s58xI", b"MZ", 64)
    coff = struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022)
    optional = struct.pack("<H22xQII6H4x", 0x20B, 0x180000000, _PAGE, _SECTOR, 6, 0, 0, 0, 6, 0)
    optional += struct.pack("<II4xHH36xI", 2 * _PAGE, _SECTOR, 3, 0x160, 16)
    optional += struct.pack("<II120x", _PAGE, len(exports))
    section = struct.pack("<8s4I12xI", b".edata", len(exports), _PAGE, _SECTOR, _SECTOR, 0x40000040)
    return (dos + coff + optional + section).ljust(_SECTOR, b"\0") + exports.ljust(_SECTOR, b"\0")
