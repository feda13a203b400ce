"""Running the real command in a process of its own."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "limphome.tools"]


def without(*modules):
    """Return the command as it is where these modules are not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    return [
        sys.executable,
        "-c",
        f"{hide}; from limphome.tools.cli.main import main; sys.exit(main())",
    ]


def limphome(*arguments, status=0, command=COMMAND, **options):
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=500, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes, **options)


def refusal(*arguments):
    """Return the one message with which a command refuses its input."""
    done = limphome(*arguments, status=2)
    assert done.stdout == ""
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("limphome: ")]
    assert done.stderr.endswith(message + "\n")
    return message


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
