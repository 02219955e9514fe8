// For an engine that runs the convolution and then a pass.
#pragma once

#include "engines/engine.h"

namespace jcc {

// These kernels win without the pass, and tuning the convolution again would double the compiling.
inline bool only_stands_by(Device& device, const Problem& p) {
  Rejections ignored;
  auto leads = [&](const Family& family) {
    return p.families[0] == family.name && !family.candidates(device, p, ignored).empty();
  };
  return leads(kStencilFamily) || (!p.strided() && leads(kHopperFamily));
}

}  // namespace jcc
