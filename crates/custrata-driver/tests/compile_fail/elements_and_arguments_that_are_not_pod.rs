// Generic, because for a concrete type the compiler lists every implementation that it knows.
use custrata_driver::*;

fn element<T: Copy + Send + 'static>(stream: &Stream) {
    let _ = stream.alloc::<T>(1);
}

fn argument<T: Copy + Send + 'static>(stream: &Stream, function: &Function, value: T) {
    let _ = unsafe { stream.launch(function, 1, value) };
}

fn main() {}
