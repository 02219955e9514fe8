// The XLA FFI handlers. Every target uses the same three: its `problem` says what to run.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jcc_prepare);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jcc_initialize);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jcc_execute);
