"""The `transreg` command: a thin layer over the public functions."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from transreg.cli.arguments import build_parser
from transreg.cli.commands import run_command
from transreg.errors import TransregError, capture_warnings

_EXIT_FAILURE = 1
_EXIT_SIGNAL_OFFSET = 128  # a shell reports termination by signal n as the status 128 + n
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141  # SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` and return its exit status. Every error is a short message, never a traceback."""
    if sys.stdout is None:
        return _report_failure("standard output is closed.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal cannot encode
    try:
        with _exit_on_termination():
            status = _parse_and_run(arguments)
        sys.stdout.flush()
    except TransregError as error:
        return _report_failure(str(error))
    except KeyboardInterrupt:
        return _report_failure("interrupted.", _EXIT_INTERRUPTED)
    except BrokenPipeError:  # the consumer, such as head, exited early
        return _report_failure(None, _EXIT_BROKEN_PIPE)
    except OSError as error:
        return _report_failure(f"{error.filename or 'cannot write'}: {error.strerror or error}.")
    except MemoryError:
        return _report_failure("there is not enough memory. Use fewer terms or levels.")
    except Exception as error:
        return _report_failure(
            f"unexpected {type(error).__name__}: {error}. This is a fault in transreg, so please report it."
        )
    return status


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to SystemExit, so that the temporary copy of piped data is deleted."""
    previous_handlers = {}
    with suppress(ValueError):  # only the main thread can set a handler
        for signal_number in (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)):
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                previous_handlers[signal_number] = signal.signal(
                    signal_number, lambda signal_number, _: sys.exit(_EXIT_SIGNAL_OFFSET + signal_number)
                )
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _parse_and_run(arguments: Sequence[str] | None) -> int:
    try:
        options = build_parser().parse_args(arguments)
    except SystemExit as exit_request:  # after --help, --version or a usage error
        return int(exit_request.code or 0)
    with capture_warnings() as messages:
        try:
            run_command(options)
        finally:
            for message in dict.fromkeys(messages):
                _print_diagnostic(f"warning: {message}")
    return 0


def _report_failure(message: str | None, status: int = _EXIT_FAILURE) -> int:
    """Print `message` as an error unless it is None, and return `status`."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:  # otherwise the interpreter flushes again at exit, and prints a traceback
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if message is not None:
        _print_diagnostic(f"error: {message}")
    return status


def _print_diagnostic(message: str) -> None:
    if sys.stderr is not None:
        with suppress(OSError):
            print(f"transreg: {message}", file=sys.stderr, flush=True)
