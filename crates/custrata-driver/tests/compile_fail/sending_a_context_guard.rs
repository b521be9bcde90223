use custrata_driver::*;

fn to_another_thread(_: impl Send) {}

fn send(guard: CurrentContext<'static>) {
    to_another_thread(guard);
}

fn main() {}
