/* signal-tables: prints where in ROCr the table stubs of two exports lead, once it is running. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <hsa/hsa.h>

static int32_t displacement(const char *code)
{
    int32_t value;
    memcpy(&value, code, sizeof value);
    return value;
}

/* The stub is: [endbr64;] mov table(%rip), %rax; jmp *slot(%rax) */
static void print_target(const char *name)
{
    const char *stub = dlsym(RTLD_DEFAULT, name);
    if (!memcmp(stub, "\xf3\x0f\x1e\xfa", 4))
        stub += 4;
    const char *table = *(char *const *)(stub + 7 + displacement(stub + 3));
    const char *target = *(char *const *)(table + displacement(stub + 9));
    Dl_info library;
    if (dladdr(target, &library))
        printf(" %s=%td", name, target - (const char *)library.dli_fbase);
}

int main(void)
{
    if (hsa_init() != HSA_STATUS_SUCCESS)
        return 1;
    print_target("hsa_amd_signal_create");
    print_target("hsa_signal_destroy");
    putchar('\n');
    return 0;
}
