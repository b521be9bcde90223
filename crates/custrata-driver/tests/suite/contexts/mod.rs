//! Tests of contexts.
