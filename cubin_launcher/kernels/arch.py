"""Names of GPU architectures. Inside the package an architecture is its capability: 90."""

import re


def parse_arch(arch: object, function: str) -> int:
    match = re.fullmatch(r"sm_(\d{2,3})a?", arch) if isinstance(arch, str) else None
    if match is None:
        is_virtual = isinstance(arch, str) and arch.startswith("compute_")
        is_family = isinstance(arch, str) and re.fullmatch(r"sm_\d+f", arch)
        why = "a virtual architecture has no machine code, so " if is_virtual else ""
        why += "code is built for each member of a family, so " if is_family else ""
        raise (ValueError if isinstance(arch, str) else TypeError)(
            f"{function}(): 'arch' must name a GPU, such as 'sm_90', got {arch!r}; "
            f"{why}use 'sm_' and the compute capability"
        )
    return int(match[1])


def compiler_target(capability: int) -> str:
    """The compiler's name for the GPU. As in Triton, a CUBIN may use all of that GPU's features."""
    return f"sm_{capability}a" if capability >= 90 else f"sm_{capability}"
