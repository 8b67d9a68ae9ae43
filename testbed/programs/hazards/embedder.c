/* Loads a shared Python late, as a server with a Python plug-in does: embedder LIBRARY ARGUMENT... */
// cc: -ldl
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **words)
{
    void *python = count > 1 ? dlopen(words[1], RTLD_NOW | RTLD_GLOBAL) : NULL;
    int (*run)(int, char **) = python ? dlsym(python, "Py_BytesMain") : NULL;
    if (!run) {
        fprintf(stderr, "embedder: %s\n", count > 1 ? dlerror() : "name a library");
        return 1;
    }
    return run(count - 1, words + 1);
}
