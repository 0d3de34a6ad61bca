"""Released under this name, for authors of families. It lives in `runtimes.user_code`."""

from bitwatch.probes.runtimes.user_code import MOST_FILES, CodeSpec, code_files, code_folder, interpreter_of

__all__ = ["MOST_FILES", "CodeSpec", "code_files", "code_folder", "interpreter_of"]
