//! What a capture cannot hold.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;

use custrata_driver::ErrorKind::{self, NotAllowed};
use custrata_driver::{Error, EventFlags, Result};
use custrata_testkit::{Gpu, LATE, on_both_drivers};

use super::{LEN, kind_of};

on_both_drivers!(calls_that_a_graph_cannot_hold_leave_the_capture_usable);
fn calls_that_a_graph_cannot_hold_leave_the_capture_usable(gpu: &Gpu) -> Result<()> {
    let (outer, event) = (gpu.stream()?, gpu.context.new_event(EventFlags::empty())?);
    let mut values = outer.zeros::<u32>(LEN)?;
    let other = outer.capture(|_| Ok(()))?;
    let graph = outer.capture(|stream| {
        stream.fill(&mut values, 1)?;
        let refusals = [
            stream.is_idle().map(drop),
            stream.host_function(|| {}),
            stream.record(&event),
            stream.wait_for_event(&event),
            stream.upload(&[1_u32]).map(drop),
            stream.download(&values).map(drop),
            stream.replay(&other),
            stream.capture(|_| Ok(())).map(drop),
            stream.graph_builder().map(drop),
            stream.with_raw(&values, |_| stream.fork().map(drop))?,
            outer.join(stream),
            outer.capture(|second| second.join(stream)).map(drop),
            gpu.context.synchronize(),
        ];
        assert_eq!(refusals.map(|refusal| refusal.map_err(|e| e.kind())), [Err(NotAllowed); 13]);
        Ok(())
    })?;
    outer.replay(&graph)?;
    assert_eq!(outer.download(&values)?, [1; LEN]);
    Ok(())
}

on_both_drivers!(a_wait_on_the_host_fails_the_capture_even_if_it_is_ignored);
fn a_wait_on_the_host_fails_the_capture_even_if_it_is_ignored(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let on_stream = stream.capture(|stream| stream.synchronize().or(Ok(())));
    let on_checkpoint = stream.capture(|stream| stream.checkpoint()?.synchronize().or(Ok(())));
    let by_a_library = stream.capture(|stream| {
        // SAFETY: the stream is alive.
        let wait = |raw| _ = unsafe { gpu.driver().cuStreamSynchronize(raw) };
        stream.with_raw(0_u32, wait)
    });
    assert_eq!([on_stream, on_checkpoint, by_a_library].map(kind_of), [NotAllowed; 3]);
    gpu.context.synchronize()
}

on_both_drivers!(a_stream_that_escapes_its_capture_is_refused);
fn a_stream_that_escapes_its_capture_is_refused(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut values, mut escaped) = (stream.zeros::<u32>(LEN)?, None);
    let graph = stream.capture(|stream| {
        escaped = Some(stream.clone());
        stream.fill(&mut values, 1)
    })?;
    let escaped = escaped.unwrap();
    let refusals = [escaped.fill(&mut values, 2), escaped.synchronize(), escaped.fork().map(drop)];
    assert_eq!(refusals.map(kind_of), [NotAllowed; 3]);
    stream.replay(&graph)?;
    drop(graph);
    assert!(!values.resource().is_in_graph());
    assert_eq!(stream.download(&values)?, [1; LEN]);
    Ok(())
}

on_both_drivers!(an_error_or_a_panic_in_the_closure_ends_the_capture);
fn an_error_or_a_panic_in_the_closure_ends_the_capture(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let mut values = stream.zeros::<u32>(LEN)?;
    let failed = stream.capture(|stream| {
        stream.fill(&mut values, 1)?;
        Err(Error::new(ErrorKind::Other, "the closure's own"))
    });
    assert_eq!(kind_of(failed), ErrorKind::Other);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        stream.capture(|stream| {
            stream.fork()?.fill(&mut values, 1)?;
            panic!("on purpose")
        })
    }));
    assert!(panicked.is_err());
    let caught = stream.capture(|stream| {
        let submit = || stream.with_raw(&mut values, |_| panic!("on purpose"));
        assert!(catch_unwind(AssertUnwindSafe(submit)).is_err());
        Ok(())
    });
    assert_eq!(kind_of(caught), NotAllowed);
    assert!(!values.resource().is_in_graph());
    assert_eq!(stream.download(&values)?, [0; LEN]);
    gpu.context.synchronize()
}

on_both_drivers!(another_thread_synchronizes_the_context_once_the_capture_has_ended);
fn another_thread_synchronizes_the_context_once_the_capture_has_ended(gpu: &Gpu) -> Result<()> {
    let stream = gpu.stream()?;
    let (mut values, (begun, has_begun)) = (stream.zeros::<u32>(LEN)?, mpsc::channel());
    let graph = thread::scope(|scope| {
        scope.spawn(move || has_begun.recv().map(|()| gpu.context.synchronize().unwrap()));
        stream.capture(move |stream| {
            _ = begun.send(());
            thread::sleep(LATE);
            stream.fill(&mut values, 1)
        })
    })?;
    stream.replay(&graph)
}
