/* Where the stand-in's other functions begin, this build is still inside its first one. */
// cc: -shared -fexceptions -fno-toplevel-reorder -Wl,-soname,libhsa-runtime64.so.1
#define PADDING "64"
#include "stand-in.h"
