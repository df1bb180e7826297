"""Element types: torch's names, with DLPack's encoding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    code: int
    bits: int
    lanes: int = 1

    @property
    def itemsize(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def packed(self) -> int:
        """The four bytes of a DLDataType, as the runtime passes them."""
        return self.code | self.bits << 8 | self.lanes << 16

    def __str__(self) -> str:
        return self.name


BY_NAME = {
    dtype.name: dtype
    for dtype in (
        *(DType(f"int{bits}", 0, bits) for bits in (8, 16, 32, 64)),
        *(DType(f"uint{bits}", 1, bits) for bits in (8, 16, 32, 64)),
        *(DType(f"float{bits}", 2, bits) for bits in (16, 32, 64)),
        DType("bfloat16", 4, 16),
        *(DType(f"complex{bits}", 5, bits) for bits in (32, 64, 128)),
        DType("bool", 6, 8),
        DType("float8_e4m3fn", 10, 8),
        DType("float8_e4m3fnuz", 11, 8),
        DType("float8_e5m2", 12, 8),
        DType("float8_e5m2fnuz", 13, 8),
        DType("float8_e8m0fnu", 14, 8),
        DType("float4_e2m1fn_x2", 17, 4, 2),
    )
}
BY_PACKED = {dtype.packed: dtype for dtype in BY_NAME.values()}
BYTE = BY_NAME["uint8"]


def name_of(dtype: object) -> str:
    """The name of a dtype of torch or NumPy, or of one given as text."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
