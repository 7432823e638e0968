// The recurrent engine, for one instruction set.
#include "recurrent_call.h"

#ifdef ARRAYATTN_SET_EXISTS
#include "recurrent_passes.h"

namespace arrayattn {
ARRAYATTN_KERNEL(RecurrentCall, recurrent)
}
#endif
