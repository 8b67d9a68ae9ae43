/*
 * The books of a program that knows its own totals.
 *
 * audit() prints "audit TITLE | RESOURCE MADE ENDED BYTES | ..." and waits for a line of input.
 * Each entry point that succeeds is printed as "called NAME".
 */
#pragma once
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)                                              \
    do {                                                                \
        if (!(condition)) {                                             \
            fprintf(stderr, "line %d: not %s\n", __LINE__, #condition); \
            exit(1);                                                    \
        }                                                               \
    } while (0)

/* Calls a function that returns a status. TRY is for those that the device may refuse. */
#define TRY(name, ...) called(#name, name(__VA_ARGS__) == 0)
#define DO(name, ...) REQUIRE(TRY(name, __VA_ARGS__))

static struct account { const char *resource; long made, ended, bytes; } accounts[24];

static inline bool called(const char *name, bool succeeded)
{
    printf("%s %s\n", succeeded ? "called" : "refused", name);
    return succeeded;
}

static inline struct account *account(const char *resource)
{
    struct account *a = accounts;
    while (a->resource && strcmp(a->resource, resource))
        a++;
    a->resource = resource;
    return a;
}

static inline void made(const char *resource, long bytes)
{
    account(resource)->made++;
    account(resource)->bytes += bytes;
}

static inline void ended(const char *resource, long bytes)
{
    account(resource)->ended++;
    account(resource)->bytes -= bytes;
}

static inline void ended_in_bulk(const char *resource)
{
    account(resource)->ended = account(resource)->made;
    account(resource)->bytes = 0;
}

static inline void audit(const char *title)
{
    char line[64];
    printf("audit %s", title);
    for (struct account *a = accounts; a->resource; a++)
        printf(" | %s %ld %ld %ld", a->resource, a->made, a->ended, a->bytes);
    putchar('\n');
    fflush(stdout);
    REQUIRE(fgets(line, sizeof line, stdin));
}
