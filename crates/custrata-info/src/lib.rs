//! CUDA device facts, occupancy and bandwidth arithmetic.
