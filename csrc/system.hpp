// All that the core needs of an operating system, and does in another way on Windows.
#pragma once

#include <cstddef>

namespace fp8kit::core {

// Has `handler` called in the child after each fork. Windows has no fork.
void after_fork(void (*handler)());

// A function that some library of this process exports, or null. On Windows it is always null.
void* find_function(const char* name);

// Faulting fresh memory in by 4 kB pages takes longer than any kernel. Only Linux takes the hint.
void prefer_huge_pages(void* memory, std::size_t size);

// a * b + c, rounded once. MinGW's `std::fma` rounds several times.
float fused_multiply_add(float a, float b, float c);

}  // namespace fp8kit::core
