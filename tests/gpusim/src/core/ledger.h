/* A file, shared by every process on the simulated machine, that records who holds how many
 * bytes on which GPU. */
#pragma once
#include "types.h"

#define LEDGER_SLOTS 256

/* One item on this process's account. Set `gpu` and leave the rest zero. */
struct charge {
    int gpu;
    size_t bytes;
    unsigned generation; /* tells a forked child which items are its parent's */
};

struct ledger_row {
    unsigned pid;
    size_t bytes;
};

/* Use the file named $GPUSIM_LEDGER plus `suffix`. Call before anything else here. */
void ledger_use_suffix(const char *suffix);

/* Grow or shrink an item to `bytes`. Returns false, with nothing changed, if the GPU is full. */
bool ledger_charge(struct charge *charge, size_t bytes);
void ledger_refund(struct charge *charge);

size_t ledger_used(int gpu);

/* List the live processes that hold memory on `gpu`, and return their number. */
unsigned ledger_rows(int gpu, struct ledger_row rows[LEDGER_SLOTS]);
