"""What a terminal shows, read from an emulator."""

import fcntl
import os
import struct
import termios

import pyte

from support import MEMPROF


class Terminal:
    def __init__(self, lab, *command):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        self.screen = pyte.Screen(100, 24)
        self.stream = pyte.ByteStream(self.screen)
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        self.process = lab.start("setsid", "--ctty", *command, env={"TERM": "xterm"}, **streams)
        os.close(slave)

    def read_until(self, text):
        while not any(text in line for line in self.screen.display):
            self.stream.feed(os.read(self.master, 4096))


def test_the_status_line_stays_below_the_jobs_output_and_ctrl_c_comes_once(lab):
    source = """
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        Cuda().allocate(5 * MIB)
        for line in range(40):
            print("line", line)
            time.sleep(0.02)
        signal.sigwait([signal.SIGINT])
        sys.exit(4 if signal.sigtimedwait([signal.SIGINT], 0.5) else 3)
        """
    terminal = Terminal(lab, MEMPROF, "run", "--", *lab.python(source))
    terminal.read_until("line 39")
    terminal.read_until("used 305.0 MiB")

    assert "gpu allocated 5.0 MiB" in terminal.screen.display[23]
    assert [line.strip() for line in terminal.screen.display[:22]] == [
        f"line {n}" for n in range(18, 40)
    ]
    os.write(terminal.master, b"\x03")
    terminal.read_until("exited with code 3")
    assert terminal.process.wait() == 3
    assert terminal.screen.margins is None or terminal.screen.margins.bottom == 23
    assert not any("gpu allocated 5.0 MiB" in line for line in terminal.screen.display)
