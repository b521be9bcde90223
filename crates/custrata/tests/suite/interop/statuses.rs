//! Errors between `cuda-driver-sys` and us, with no call to a driver.

use cuda_driver_sys::CUresult as Theirs;
use custrata::interop::cuda_driver_sys::{check, checked, status_of};
use custrata::sys::CUresult;
use custrata::{Error, ErrorKind};

extern "C" fn answer(status: u32) -> u32 {
    status
}

/// Calls a function that is declared as `cuda-driver-sys` declares the driver's.
fn call_that_answers(status: u32) -> custrata::Result<()> {
    type Declared = unsafe extern "C" fn(u32) -> Theirs;
    // SAFETY: `checked!` takes the answer as the integer that it is.
    unsafe {
        let declared = std::mem::transmute::<extern "C" fn(u32) -> u32, Declared>(answer);
        checked!(declared(status))
    }
}

#[test]
fn any_status_becomes_an_error_and_goes_back_as_one_that_their_enum_has() {
    assert!(call_that_answers(0).is_ok() && check(Theirs::CUDA_SUCCESS).is_ok());
    let mut exact = 0;
    for raw in (1..=1100).chain([u32::MAX]) {
        let error = call_that_answers(raw).unwrap_err();
        assert_eq!(error.status(), Some(CUresult(raw)));
        assert!(error.to_string().starts_with("declared failed"), "{error}");
        let back = status_of(&error);
        if back as u32 == raw {
            exact += 1;
            assert_eq!(CUresult(raw).name(), Some(&*format!("{back:?}")));
            assert_eq!(check(back).unwrap_err().kind(), error.kind());
        } else if CUresult(raw).is_sticky() {
            assert_eq!(back, Theirs::CUDA_ERROR_LAUNCH_FAILED);
        } else {
            assert_eq!(back, Theirs::CUDA_ERROR_UNKNOWN);
        }
    }
    assert_eq!(exact, 75, "the failures that CUDA 10.2 has");
}

#[test]
fn an_error_without_a_status_gets_the_nearest() {
    let nearest = |kind| status_of(&Error::new(kind, "no driver call failed"));
    assert_eq!(nearest(ErrorKind::OutOfMemory), Theirs::CUDA_ERROR_OUT_OF_MEMORY);
    assert_eq!(nearest(ErrorKind::OutOfBounds), Theirs::CUDA_ERROR_INVALID_VALUE);
    assert_eq!(nearest(ErrorKind::Corrupt), Theirs::CUDA_ERROR_UNKNOWN);
}
