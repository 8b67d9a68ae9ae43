// cc: -shared -fexceptions -fno-toplevel-reorder -Wl,-soname,libhsa-runtime64.so.1
#define PADDING "0"
#include "stand-in.h"
