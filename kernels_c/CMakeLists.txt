cmake_minimum_required(VERSION 3.26)
project(tilescope_kernels LANGUAGES C)
