"""One run of NVRTC in a process of its own, which reports every file that NVRTC looked for.

NVRTC can neither list the files that it read nor be kept from reading any. So this script puts
its own functions into NVRTC's table of imported ones, in place of the C library's that open files.
In the user's process that would disturb other users of NVRTC.

The request on stdin and the reply on stdout are marshalled dicts. To start quickly, this script
imports only a little of the standard library.
"""

from __future__ import annotations

import codecs
import ctypes
import errno
import marshal
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

# For each function of the C library that finds a file, which of its arguments is the path.
_PATH_ARGUMENTS = {
    **dict.fromkeys(["fopen", "fopen64", "open", "open64", "stat", "stat64"], 0),
    **dict.fromkeys(["__xstat", "__xstat64"], 1),
}

# NVRTC makes some paths absolute. It is told that the working directory starts with this, which
# changes no path's meaning, and shows which ones would differ in another working directory.
_WORKING_MARK = b"/."

_WORD = ctypes.c_void_p
# Each replaced function takes at most three integers or pointers, all passed in registers.
_FUNCTION = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD, use_errno=True)
_READ_AND_WRITE = 3

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fmemopen.restype = _libc.strdup.restype = _WORD


def is_absent(path: bytes) -> bool:
    """Whether an #include would find no file at `path`."""
    return os.path.isdir(path) or not os.access(path, os.R_OK)


class _Files:
    """Reads each file once, and gives NVRTC those bytes, whatever happens to the file later."""

    def __init__(self, request: dict[str, Any], reply: Callable[[object], NoReturn]) -> None:
        self.contents: dict[bytes, bytes | None] = {}
        self._request, self._reply = request, reply
        self._written: set[bytes] = set()
        self._held: list[object] = []  # This keeps alive what NVRTC has pointers to.
        try:
            self._working = os.getcwdb()
        except FileNotFoundError:  # The working directory was deleted.
            self._working = b"/proc/self/cwd"

    def watch(self, library: ctypes.CDLL) -> None:
        version = ctypes.cast(library.nvrtcVersion, _WORD).value
        base, page = version - self._request["version_offset"], os.sysconf("SC_PAGE_SIZE")
        for name, offset in self._request["import_offsets"]:
            slot = _WORD.from_address(base + offset)
            if name in _PATH_ARGUMENTS:
                replacement = _FUNCTION(self._watching(name, slot.value or 0))
            elif name == "getcwd":
                replacement = _FUNCTION(self._tell_working_directory)
            else:
                continue
            start = _WORD((base + offset) // page * page)
            if _libc.mprotect(start, ctypes.c_size_t(page), _READ_AND_WRITE):
                raise OSError(ctypes.get_errno(), "cannot watch which files NVRTC opens")
            self._held.append(replacement)
            slot.value = ctypes.cast(replacement, _WORD).value

    def _tell_working_directory(self, buffer: int | None, size: int, _: object) -> int | None:
        marked = _WORKING_MARK + self._working + b"\0"
        if buffer is None:
            return _libc.strdup(marked)
        if len(marked) > size:
            ctypes.set_errno(errno.ERANGE)
            return None
        ctypes.memmove(buffer, marked, len(marked))
        return buffer

    def _watching(self, name: str, address: int) -> Callable[..., int | None]:
        original = _FUNCTION(address)

        def replacement(*arguments: int) -> int | None:
            path = ctypes.string_at(arguments[_PATH_ARGUMENTS[name]])
            path = path.removeprefix(_WORKING_MARK + self._working.rstrip(b"/") + b"/")
            if _opens_to_write(name, arguments[1]):  # Some options make NVRTC write a report.
                self._written.add(path)
                self.contents.pop(path, None)
            elif path not in self._written and not ("stat" in name and self._is_no_input(path)):
                data = self._read(path)
                if name.startswith("fopen"):
                    return None if data is None else self._stream_of(data)
            return original(*arguments)

        return replacement

    def _is_no_input(self, path: bytes) -> bool:
        """Whether `path` is a folder or a text in memory, whose status NVRTC also asks for."""
        is_built_in = path in (b"__nv_nvrtc_builtin_header.h", b"__nv_name_map")
        is_folder = path in (b".", self._working, _WORKING_MARK + self._working)
        return is_built_in or is_folder or path in self._request["only_cited"]

    def _stream_of(self, data: bytes) -> int | None:
        """A FILE* over `data`, without any byte order mark, which NVRTC rejects in a header."""
        self._held.append(data := data.removeprefix(codecs.BOM_UTF8))
        return _libc.fmemopen(data, ctypes.c_size_t(len(data)), b"r")

    def _read(self, path: bytes) -> bytes | None:
        if path not in self.contents:
            self.contents[path] = None if is_absent(path) else self._read_within_limit(path)
        if self.contents[path] is None:
            ctypes.set_errno(errno.ENOENT)
        return self.contents[path]

    def _read_within_limit(self, path: bytes) -> bytes:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > self._request["max_bytes"]:
            self._reply({"refused": path})
        with open(path, "rb") as file:
            return file.read()


def _opens_to_write(function: str, mode: int | None) -> bool:
    if function.startswith("fopen"):
        return bool(set(ctypes.string_at(mode or 0)) & set(b"wa+"))
    return function.startswith("open") and (mode or 0) & os.O_ACCMODE != os.O_RDONLY


def _compile(nvrtc: ctypes.CDLL, request: dict[str, Any]) -> dict[str, object]:
    def check(status: int) -> None:
        if status:
            nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
            sys.exit(nvrtc.nvrtcGetErrorString(status).decode())

    def strings(items: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(product: str) -> bytes:
        size = ctypes.c_size_t()
        check(getattr(nvrtc, f"nvrtcGet{product}Size")(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(nvrtc, f"nvrtcGet{product}")(program, buffer))
        return buffer.raw

    def lower(expression: bytes) -> str:
        name = ctypes.c_char_p()
        check(nvrtc.nvrtcGetLoweredName(program, expression, ctypes.byref(name)))
        return (name.value or b"").decode()

    program, headers, options = _WORD(), request["headers"], request["options"]
    source = request["text"], request["name"]
    includes = len(headers), strings([*headers.values()]), strings([*headers])
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), *source, *includes))
    for expression in request["expressions"]:
        check(nvrtc.nvrtcAddNameExpression(program, expression))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
    if failed:
        return {"cubin": None, "ptx": None, "lowered": [], "log": log}
    lowered = list(map(lower, request["expressions"]))
    ptx = fetch("PTX").rstrip(b"\0")
    return {"cubin": fetch("CUBIN"), "ptx": ptx, "lowered": lowered, "log": log}


def _main() -> None:
    request, output = marshal.load(sys.stdin.buffer), os.dup(1)
    os.dup2(2, 1)  # Some options make NVRTC print.

    def reply(message: Any) -> NoReturn:
        with open(output, "wb") as file:
            marshal.dump(message, file)
        os._exit(0)

    def stop(failure: sys.UnraisableHookArgs) -> NoReturn:
        print(repr(failure.exc_value), file=sys.stderr, flush=True)
        os._exit(1)

    # After an exception in a replacement, ctypes would give NVRTC an arbitrary result.
    sys.unraisablehook = stop
    nvrtc, files = ctypes.CDLL(os.fsdecode(request["library"])), _Files(request, reply)
    files.watch(nvrtc)
    reply(_compile(nvrtc, request) | {"files": files.contents})


if __name__ == "__main__":
    _main()
