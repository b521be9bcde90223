use custrata_driver::*;

fn launch(stream: &Stream, function: &Function, buffer: &mut DeviceBuffer<u32>) -> Result<()> {
    stream.launch(function, 1, buffer)
}

fn main() {}
