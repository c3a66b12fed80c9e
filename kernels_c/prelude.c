/* The start of the module that cffi generates. */
#include <stdint.h>

#include "api.h"
