//! `custrata store`.
