/* A stand-in for HSA's signal calls. Unlike the real one, it lets its caller cut a call short. */

/* Runs inside hsa_signal_create, if set. */
void (*interruption)(void);

int hsa_signal_create(long value, unsigned count, const void *consumers, unsigned long *signal)
{
    static unsigned long last;
    unsigned long damage = 0;
    (void)value, (void)count, (void)consumers;
    /* Nearly every byte of this is one that a breakpoint would make the call fail on. */
    __asm__ volatile(".rept " PADDING "; movabs $0, %%rax; or %%rax, %0; .endr" : "+r"(damage) : : "rax");
    if (interruption)
        interruption();
    *signal = __atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
    return damage != 0;
}

int hsa_signal_destroy(unsigned long signal) { return !signal; }

int hsa_amd_signal_create(long value, unsigned count, const void *consumers, long attributes, unsigned long *signal)
{
    (void)attributes;
    return hsa_signal_create(value, count, consumers, signal);
}
