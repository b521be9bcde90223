//! Captured and explicit graphs.

use custrata::{Result, Stream, Temporaries};

use super::Fixture;

pub fn captures(fixture: &Fixture) -> Result<()> {
    let stream = ok!(fixture.stream());
    let (mut a, mut b) = (ok!(stream.alloc::<u32>(4)), ok!(stream.alloc::<u32>(2)));
    let mut work = |main: &Stream, value| {
        let mut temporary = main.alloc(2)?;
        main.fork()?.fill(&mut temporary, value)?;
        main.fill(&mut a, 1)?;
        main.copy(&temporary, &mut b)?;
        main.copy(&b, &mut a.slice_mut(2..)?)
    };
    let temporaries = Temporaries::new(&stream);
    let mut graph = ok!(temporaries.capture(|main| work(main, 2)));
    ok!(stream.replay(&graph));
    ok!(graph.update(|main| work(main, 3)));
    assert_eq!(ok!(stream.download(&a)), [1, 1, 2, 2]);
    ok!(stream.replay(&graph));
    drop((graph, b));
    assert_eq!(ok!(stream.download(&a)), [1, 1, 3, 3]);
    Ok(())
}

pub fn explicit_graphs(fixture: &Fixture) -> Result<()> {
    // SAFETY: it is PTX.
    let module = ok!(unsafe { fixture.context.load_module(custrata_testkit::kernels::PTX) });
    let (increase, stream) = (ok!(module.function("increase")), ok!(fixture.stream()));
    let (mut a, mut b) = (ok!(stream.alloc::<u32>(2)), ok!(stream.zeros::<u32>(4)));
    // A builder is gone after `build`, whether or not that fails.
    let (mut graph, [fill, launch, copy]) = ok!({
        let mut builder = ok!(stream.graph_builder());
        let start = ok!(builder.empty(&[]));
        let fill = ok!(builder.fill(&[start], &mut a, 1));
        // SAFETY: the kernel touches two values.
        let launch = ok!(unsafe { builder.launch(&[], &increase, 2, (&mut a, 2_usize, 1)) });
        let copy = ok!(builder.copy(&[], &a, &mut b.slice_mut(..2)?));
        builder.build().map(|graph| (graph, [fill, launch, copy]))
    });
    ok!(stream.replay(&graph));
    ok!(graph.set_fill(fill, &mut a, 10));
    // SAFETY: the kernel touches two values.
    ok!(unsafe { graph.set_launch(launch, &increase, 2, (&mut a, 2_usize, 5)) });
    ok!(graph.set_copy(copy, &a, &mut b.slice_mut(2..)?));
    ok!(stream.replay(&graph));
    assert_eq!(ok!(stream.download(&b)), [2, 2, 15, 15]);
    Ok(())
}
