"""The command of `memprof run` gets each signal once, as it would without memprof."""

import os
import signal
import time

import pytest

from support import MEMPROF, MIB
from support.lab import children, status_field, wait_until

# Reports how many times the signal in its argument came, and the value sent with it.
COUNT = """
    import signal
    number = int(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    cuda = Cuda()
    if sys.argv[2:]:
        os.setsid()
    pause()
    first, count = signal.sigwaitinfo([number]), 1
    while signal.sigtimedwait([number], 0.6):
        count += 1
    cuda.allocate(MIB)
    report(count=count, value=first.si_status)
    """


def descendants(pid):
    return [pid, *(it for child in children(pid) for it in descendants(child))]


def signal_each(pids, number):
    for pid in pids:
        os.kill(pid, number)
        time.sleep(0.005)


def with_words(pid, words):
    """What `pkill -f` would match, of these processes alone."""
    return [it for it in descendants(pid) if words in open(f"/proc/{it}/cmdline").read()]


SENDERS = {
    "memprof alone": os.kill,
    "the group": os.killpg,
    "every process": lambda pid, number: signal_each(descendants(pid), number),
    "every process, children first": lambda pid, number: signal_each(
        descendants(pid)[::-1], number
    ),
    "by the script's name": lambda pid, number: signal_each(with_words(pid, "job0.py"), number),
    "by memprof's name": lambda pid, number: signal_each(with_words(pid, "memprof\0"), number),
}


def start_counting(lab, number, *arguments, capture="auto"):
    command = [*lab.python(COUNT), int(number), *arguments]
    memprof = lab.start_run(*command, flags=["--capture", capture], start_new_session=True)
    memprof.wait_for_pause()
    memprof.resume()
    return memprof


@pytest.mark.parametrize("sender", SENDERS)
def test_a_signal_arrives_once_and_the_trace_goes_on(lab, sender):
    memprof = start_counting(lab, signal.SIGTERM)
    SENDERS[sender](memprof.pid, signal.SIGTERM)

    assert memprof.result()["count"] == 1 and memprof.finish() == 0
    assert lab.analyze().device()["allocated_bytes"] == MIB


@pytest.mark.parametrize("sender", ["memprof alone", "every process"])
@pytest.mark.parametrize(
    ("number", "capture"),
    [(signal.SIGALRM, "ebpf"), (signal.SIGXCPU, "preload"), (signal.SIGRTMIN + 3, "auto")],
)
def test_any_signal_is_the_commands(lab, number, capture, sender):
    memprof = start_counting(lab, number, capture=capture)
    SENDERS[sender](memprof.pid, number)

    assert memprof.result()["count"] == 1 and memprof.finish() == 0


def test_a_signal_while_memprof_starts_ends_the_command(lab):
    memprof = lab.start_run("sleep", "100")
    wait_until(lambda: len(children(memprof.pid)) > 1, "the witness")

    assert memprof.finish(signal.SIGTERM) == 128 + signal.SIGTERM


def test_a_queued_signal_keeps_its_value(lab):
    memprof = start_counting(lab, signal.SIGRTMIN)
    source = f"Api('libc.so.6').call('sigqueue', {memprof.pid}, {int(signal.SIGRTMIN)}, 77)"
    lab.call(*lab.python(source))

    assert memprof.result()["value"] == 77


@pytest.mark.parametrize("sender", ["the group", "every process"])
def test_a_command_that_has_left_the_group_gets_its_signal_once(lab, sender):
    memprof = start_counting(lab, signal.SIGINT, "setsid")
    wait_until(
        lambda: all(os.getpgid(it) != memprof.pid for it in children(memprof.pid)), "the witness"
    )
    SENDERS[sender](memprof.pid, signal.SIGINT)

    assert memprof.result()["count"] == 1


def test_a_stop_and_a_continue_for_memprof_are_for_the_command_too(lab):
    memprof = lab.start_run(*lab.python("report()\npause()"), process_group=0)
    pids = [memprof.pid, memprof.result()["pid"]]
    for number, is_stopped in [(signal.SIGTSTP, True), (signal.SIGCONT, False)]:
        memprof.send_signal(number)
        expected = [is_stopped] * 2
        wait_until(
            lambda it=expected: [status_field(pid, "State") == "T" for pid in pids] == it, number
        )

    assert memprof.finish() == 0


def test_ignored_and_blocked_signals_are_inherited(lab):
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    prefix = ["env", "--ignore-signal=PIPE,HUP,CHLD,XFSZ", "--block-signal=USR1"]
    traced = lab.call(*prefix, MEMPROF, "run", "-q", "--", *show)

    assert traced.stdout == lab.call(*prefix, *show).stdout


@pytest.mark.parametrize("capture", ["auto", "ebpf", "preload"])
def test_a_childs_exit_interrupts_no_wait(lab, capture):
    source = """
        import select, socket, struct, time
        Cuda().allocate(MIB)
        libc, epoll = ctypes.CDLL(None, use_errno=True), select.epoll()
        reader, _ = socket.socketpair()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 200_000))
        buffer, timeout = ctypes.create_string_buffer(128), struct.pack("ll", 0, 200_000_000)
        errors = []
        for wait in [
            lambda: libc.epoll_wait(epoll.fileno(), buffer, 1, 200),
            lambda: libc.recv(reader.fileno(), buffer, 1, 0),
            lambda: libc.sigtimedwait(buffer, None, timeout),
        ]:
            if os.fork() == 0:
                time.sleep(0.05)
                os._exit(0)
            errors.append(wait() and ctypes.get_errno())
            os.wait()
        report(errors=errors)
        """
    plain = lab.start(*lab.python(source)).result()

    assert (
        lab.run(*lab.python(source), flags=["--capture", capture]).result["errors"]
        == plain["errors"]
    )
