// The direct route's part of jaxoffload._native.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxoffload {

void DefineDirect(nanobind::module_& module);

}  // namespace jaxoffload
