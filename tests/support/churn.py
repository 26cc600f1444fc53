"""A PyTorch job that allocates at full speed, steered through its standard input."""

# A command is "churn" (until the next command), "exec", or a number of allocations to make.
CHURN = """
    import random, select, torch
    rng, kept = random.Random(1), [torch_bytes(MIB)] * 50
    def allocate(count):
        for _ in range(count):
            kept[rng.randrange(50)] = torch_bytes(rng.randrange(1, 20 * MIB))
    # With a buffer, `select` would miss a line that came with the one before.
    for command in open(0, "rb", buffering=0):
        if command == b"churn\\n":
            while not select.select([0], [], [], 0)[0]:
                allocate(100)
        elif command == b"exec\\n":
            os.execv("/bin/sleep", ["sleep", "60"])
        else:
            allocate(int(command))
            report(**torch_counters())
    """
