"""Seeing whether a call runs any Python."""

import sys


def python_frames_of(call):
    """Returns the names of the Python functions that a call enters."""
    names = []

    def note_frame(frame, event, _):
        if event == "call" and "fake_driver" not in frame.f_code.co_filename:
            names.append(frame.f_code.co_name)

    sys.setprofile(note_frame)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names[1:]
