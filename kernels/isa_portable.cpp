// Four lanes through the compiler's generic vectors: SSE2 on x86-64 and NEON on Arm.
#include "routines.h"

#define DGCN_LANES 4
#define DGCN_ROUTINES kPortableRoutines
#include "isa.h"
