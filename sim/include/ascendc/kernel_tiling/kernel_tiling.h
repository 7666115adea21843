// CANN declares the tiling structs of its high-level API here. The simulator has none of that API,
// but vector kernels often include this header without using it.
#pragma once
