//! Tests of `custrata-info`.

mod bandwidth;
mod capability;
mod devices;
mod occupancy;
