//! Tests of instance.
