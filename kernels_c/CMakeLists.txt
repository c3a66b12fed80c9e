cmake_minimum_required(VERSION 3.26)
project(tilescope_kernels LANGUAGES C)

set(TS_SANITIZE "" CACHE STRING "Sanitizers for a test build, such as address,undefined")
set(TS_EMULATE_AVX512 "" CACHE STRING "Include folders that emulate AVX-512, for a test build")

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No fast-math: masks depend on infinities. No contraction: a fused multiply-add is always asked for.
set(CMAKE_C_FLAGS_RELEASE "-O2")
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(TS_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${TS_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TS_SANITIZE})
endif()

add_custom_command(
  OUTPUT _native.c
  COMMAND Python::Interpreter -m cffi.gen_src read-sources tilescope._native
          ${CMAKE_CURRENT_SOURCE_DIR}/api.h ${CMAKE_CURRENT_SOURCE_DIR}/prelude.c _native.c
  DEPENDS api.h prelude.c)
Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI _native.c dispatch.c threads.c)
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE Threads::Threads m)
install(TARGETS _native DESTINATION tilescope)

# The same sources, once for each instruction set.
function(add_isa name)
  add_library(${name} OBJECT
    attention.c cache.c float_matmul.c pack.c packed_matmul.c panels.c rows.c target.c)
  string(TOUPPER ${name} upper)
  target_compile_definitions(${name} PRIVATE TS_TARGET=${name} TS_${upper})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  if(TS_EMULATE_AVX512)
    foreach(name avx512 avx512bw)
      add_isa(${name} -mavx2 -mfma -mf16c -Wno-pass-failed) # Clang cannot follow all of SIMDe's loop hints
      target_include_directories(${name} SYSTEM BEFORE PRIVATE ${TS_EMULATE_AVX512})
    endforeach()
    target_compile_definitions(_native PRIVATE TS_EMULATE_AVX512)
  else()
    set(wide -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    add_isa(avx512bw ${wide})
    add_isa(avx512 ${wide} -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
endif()
