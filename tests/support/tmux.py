"""A real terminal, with a shell in it."""

import shlex

from .lab import wait_until


class Tmux:
    def __init__(self, lab, columns=80, rows=24):
        self.lab = lab
        self.call("-f", "/dev/null", "new-session", "-d", "-x", columns, "-y", rows, "sh")

    def call(self, *arguments):
        return self.lab.call("tmux", "-u", "-S", self.lab.dir / "tmux", *arguments).stdout

    def run(self, *command):
        self.press(shlex.join(map(str, command)) + '; echo "exit $?"', "Enter")

    def press(self, *keys):
        self.call("send-keys", *keys)

    def screen(self):
        return self.call("capture-pane", "-p")

    def wait_for(self, *texts, without="\0"):
        def if_shown():
            screen = self.screen()
            return all(text in screen for text in texts) and without not in screen and screen

        try:
            return wait_until(if_shown, texts, 30)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.screen()}") from None

    def is_restored(self):
        terminal, *modes = self.call(
            "display", "-p", "#{pane_tty} #{alternate_on} #{cursor_flag}"
        ).split()
        settings = self.lab.call("stty", "-a", "-F", terminal).stdout.split()
        return modes == ["0", "1"] and {"icanon", "echo"} <= set(settings)

    def close(self):
        self.call("kill-server")
