// The host build finds this header before the product's of the same name.
#pragma once

#include "testing/host/sm80.h"
