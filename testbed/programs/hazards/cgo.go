// Usage: cgo STAND_IN
// Calls the stand-in for HSA from goroutines whose stacks move, also in the middle of a call, and
// which are preempted by signals. Then it answers like rocm/puppet.c, and waits for its input to end.
package main

/*
#include <dlfcn.h>
extern void growStack(void);
static int (*create)(long, unsigned, void *, unsigned long *), (*destroy)(unsigned long);

static inline void load(char *path) {
	void *library = dlopen(path, RTLD_NOW);
	create = dlsym(library, "hsa_signal_create");
	destroy = dlsym(library, "hsa_signal_destroy");
	*(void (**)(void))dlsym(library, "interruption") = growStack;
}
static inline unsigned long make_signal(void) {
	unsigned long signal;
	return create(1, 0, 0, &signal) ? 0 : signal;
}
static inline int end_signal(unsigned long signal) { return destroy(signal); }
*/
import "C"

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
)

func descend(depth int) int {
	if depth == 0 {
		runtime.Gosched()
		return 0
	}
	return descend(depth-1) + 1
}

//export growStack
func growStack() { descend(1000) }

func main() {
	C.load(C.CString(os.Args[1]))
	var made, destroyed atomic.Int64
	var group sync.WaitGroup
	for worker := 0; worker < 32; worker++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for round := 0; round < 200; round++ {
				signal := C.make_signal()
				made.Add(1)
				if round%100 == 0 {
					runtime.GC()
				} else if C.end_signal(signal) == 0 {
					destroyed.Add(1)
				}
			}
		}()
	}
	group.Wait()
	fmt.Printf("ok pid=%d made=%d destroyed=%d\n", os.Getpid(), made.Load(), destroyed.Load())
	_, _ = io.Copy(io.Discard, os.Stdin)
}
