"""A job with one GPU buffer, which it reallocates at each size that the test sends."""

RESIZABLE_JOB = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: report(signalled=True))
    cuda, held = Cuda(), 0
    pause()
    for line in sys.stdin:
        if held:
            cuda.free(held)
        pointer = c_uint64()
        cuda.status("cuMemAlloc_v2", byref(pointer), int(line) * MIB)
        held = pointer.value
        report()
    """


def resize(job, mebibytes):
    job.send_line(mebibytes)
    return job.result()


def start_resizable_job(lab, *arguments, **options):
    job = lab.start_paused(*lab.python(RESIZABLE_JOB), *arguments, **options)
    job.resume()
    resize(job, 1)
    return job
