//! User objects: a destructor that runs once no program, graph or launch refers to it.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;
use std::{ptr, thread};

use custrata_sys::{
    CUgraph, CUhostFn, CUresult, CUuserObject, CUuserObject_flags, CUuserObjectRetain_flags,
};

use crate::entry::{IN_HOST_FUNCTION, Out};
use crate::handles::opaque;
use crate::state::{Call, Status, require};

pub(super) struct UserObject {
    destructor: unsafe extern "C" fn(*mut c_void),
    data: usize,
}

impl Drop for UserObject {
    /// Runs the destructor on another thread, as the real driver does, and so outside the lock.
    fn drop(&mut self) {
        let Self { destructor, data } = *self;
        _ = thread::Builder::new().name("custrata-sim".to_owned()).spawn(move || {
            IN_HOST_FUNCTION.set(true);
            // SAFETY: the object's creator asked for exactly this call.
            unsafe { destructor(ptr::with_exposed_provenance_mut(data)) };
        });
    }
}

/// The references to a user object that the program holds.
pub(super) struct References {
    object: Arc<UserObject>,
    count: c_uint,
}

fn checked(count: c_uint) -> Status<c_uint> {
    require((1..=c_int::MAX as c_uint).contains(&count)).map(|()| count)
}

impl Call<'_> {
    /// Takes `count` of the program's references.
    fn take_references(&mut self, handle: CUuserObject, count: c_uint) -> Status<Arc<UserObject>> {
        let held = self.graphs.user_objects.get_mut(handle.addr());
        let Some(held) = held.filter(|held| held.count >= count) else {
            return Err(self.stale("a reference to a user object"));
        };
        held.count -= count;
        let object = held.object.clone();
        if held.count == 0 {
            self.graphs.user_objects.remove(handle.addr());
        }
        Ok(object)
    }

    pub(crate) unsafe fn cuUserObjectCreate(
        &mut self,
        out: Out<CUuserObject>,
        data: *mut c_void,
        destructor: CUhostFn,
        count: c_uint,
        flags: c_uint,
    ) -> Status {
        let destructor = destructor.ok_or(CUresult::CUDA_ERROR_INVALID_VALUE)?;
        require(flags == CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC.0)?;
        let count = checked(count)?;
        out.set(opaque(0))?;
        let object = Arc::new(UserObject { destructor, data: data.expose_provenance() });
        out.set(opaque(self.graphs.user_objects.insert(References { object, count })))
    }

    pub(crate) fn cuUserObjectRelease(&mut self, handle: CUuserObject, count: c_uint) -> Status {
        self.take_references(handle, checked(count)?).map(drop)
    }

    pub(crate) fn cuGraphRetainUserObject(
        &mut self,
        graph: CUgraph,
        handle: CUuserObject,
        count: c_uint,
        flags: c_uint,
    ) -> Status {
        let moves = CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE.0;
        require(flags <= moves)?;
        let count = checked(count)?;
        self.template(graph)?;
        let object = self.take_references(handle, if flags == moves { count } else { 0 })?;
        self.template(graph)?.objects.push(object);
        Ok(())
    }
}
