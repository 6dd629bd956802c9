// A function that exists for the linker's sake. It is weak, so that the emulated driver can replace it.
#include <stdio.h>
#include <stdlib.h>

static int refuse(const char* name) {
  fprintf(stderr, "%s was called in a stub library\n", name);
  abort();
}

#define STUB(name) \
  __attribute__((weak)) int name(void) { return refuse(#name); }
