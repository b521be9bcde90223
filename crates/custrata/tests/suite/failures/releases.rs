//! A release that fails once is tried again, so the sweeps leave nothing. Here it fails for good.

use std::thread;

use custrata::sim::{CUresult, Simulator, Violation, ViolationKind};

use super::injector::{Failure, Injector};
use super::program::{PARTS, Part};
use super::sweep::play;

const STATUS: CUresult = CUresult::CUDA_ERROR_UNKNOWN;

/// Each function that releases something, and how the simulator names all that may then be left:
/// the resource itself, and what cannot go before it.
const RELEASES: &[(&str, &[&str])] = &[
    ("cuArrayDestroy", &["an array", "(Plain)"]),
    ("cuCtxDestroy", &["a context"]),
    ("cuDevicePrimaryCtxRelease", &["a context"]),
    ("cuEventDestroy", &["an event"]),
    ("cuGraphDestroy", &["a graph"]),
    ("cuGraphExecDestroy", &["an executable"]),
    ("cuGreenCtxDestroy", &["a green context", "a context"]),
    ("cuLinkDestroy", &["a linker"]),
    ("cuMemAddressFree", &["reserved addresses"]),
    ("cuMemFree", &["(Plain)"]),
    ("cuMemFreeAsync", &["(Pooled)"]),
    ("cuMemFreeHost", &["(Pinned", "(Alias)"]),
    ("cuMemHostUnregister", &["(Registered"]),
    ("cuMemRelease", &["a handle to"]),
    ("cuMemUnmap", &["(Mapped", "reserved addresses"]),
    ("cuMipmappedArrayDestroy", &["a mipmapped array", "(Plain)"]),
    ("cuModuleUnload", &["a module", "(Plain)"]),
    ("cuStreamDestroy", &["a stream"]),
    ("cuSurfObjectDestroy", &["a surface object"]),
    ("cuTexObjectDestroy", &["a texture object"]),
];

fn check(part: &Part, release: &'static str, may_be_left: &[&str]) {
    let sim = Simulator::builder().devices(2).build();
    sim.fail_when(move |function| (function == release).then_some(STATUS));
    if let Err(error) = play(part, &sim, &Injector::default(), &mut None) {
        assert!(Failure::Driver(STATUS).explains(&error), "{release}: {error:?}");
    }
    let is_due = |violation: &Violation| {
        let text = violation.to_string();
        violation.kind() == ViolationKind::Leak && may_be_left.iter().any(|it| text.contains(it))
    };
    let left = sim.finish();
    assert!(!left.is_empty() && left.iter().all(is_due), "{release}: {left:#?}");
}

#[test]
fn a_release_that_always_fails_leaves_only_its_own_resource() {
    // Side by side, since the simulator waits a while before it calls anything leaked.
    thread::scope(|scope| {
        for &(release, may_be_left) in RELEASES {
            let reaches = |part: &&Part| part.reaches.split_whitespace().any(|it| it == release);
            assert!(PARTS.iter().any(|part| reaches(&part)), "{release}");
            for part in PARTS.iter().filter(reaches) {
                scope.spawn(move || check(part, release, may_be_left));
            }
        }
    });
}
