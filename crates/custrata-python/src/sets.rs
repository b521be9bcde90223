//! Working sets: stored objects in tuples, lists and dicts, and their views in the same form.

use std::collections::HashSet;
use std::sync::Arc;

use custrata::Result;
use custrata::plumbing::Access;
use custrata::storage::{self, DeviceGuard, DeviceGuardMut, Shared, Unique};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::buffer::Buffer;
use crate::error::invalid;
use crate::gpu::Gpu;
use crate::stored::{Guard, Stored};

/// Deeper than any program needs; a list that contains itself is refused here.
const MAX_DEPTH: usize = 16;

pub(crate) type Request = (Vec<Shared<storage::Stored<u8>>>, Vec<Unique<storage::Stored<u8>>>);
pub(crate) type Guards = (Vec<DeviceGuard<u8>>, Vec<DeviceGuardMut<u8>>);

/// The `write` argument: all objects, none, or those of a collection.
pub(crate) enum Writes {
    All(bool),
    Only(HashSet<usize>),
}

impl FromPyObject<'_, '_> for Writes {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(all) = value.extract::<bool>() {
            return Ok(Self::All(all));
        }
        let address = |one: PyResult<Bound<'_, PyAny>>| Ok(one?.cast::<Stored>()?.as_ptr().addr());
        match value.try_iter() {
            Ok(objects) => objects.map(address).collect::<PyResult<_>>().map(Self::Only),
            Err(_) => Err(PyTypeError::new_err(
                "`write` is True, False, or a list of the objects to write",
            )),
        }
    }
}

enum Structure {
    Stored(Py<Stored>),
    /// The items, and the class if this is a named tuple.
    Tuple(Vec<Structure>, Option<Py<PyAny>>),
    List(Vec<Structure>),
    Dict(Vec<(Py<PyAny>, Structure)>),
}

impl Structure {
    fn of(value: &Bound<'_, PyAny>, depth: usize, found: &mut Vec<Py<Stored>>) -> PyResult<Self> {
        if let Ok(stored) = value.cast::<Stored>() {
            found.push(stored.clone().unbind());
            return Ok(Self::Stored(stored.clone().unbind()));
        }
        if depth == MAX_DEPTH {
            return Err(invalid(format!("a set is nested over {MAX_DEPTH} deep; flatten it")));
        }
        let mut within = |item: Bound<'_, PyAny>| Self::of(&item, depth + 1, found);
        if let Ok(tuple) = value.cast::<PyTuple>() {
            let named = value.hasattr("_fields")?.then(|| value.get_type().into_any().unbind());
            Ok(Self::Tuple(tuple.iter().map(within).collect::<PyResult<_>>()?, named))
        } else if let Ok(list) = value.cast::<PyList>() {
            list.iter().map(within).collect::<PyResult<_>>().map(Self::List)
        } else if let Ok(dict) = value.cast::<PyDict>() {
            let items = dict.copy()?.into_iter().map(|(key, it)| Ok((key.unbind(), within(it)?)));
            items.collect::<PyResult<_>>().map(Self::Dict)
        } else {
            Err(PyTypeError::new_err(format!(
                "a {} is not stored; pass a Stored, or a tuple, list or dict of them",
                value.get_type().name()?
            )))
        }
    }

    fn fill<'py>(
        &self,
        py: Python<'py>,
        view: &dyn Fn(&Py<Stored>) -> Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let all =
            |forms: &[Self]| forms.iter().map(|it| it.fill(py, view)).collect::<PyResult<Vec<_>>>();
        match self {
            Self::Stored(stored) => Ok(view(stored)),
            Self::Tuple(forms, None) => Ok(PyTuple::new(py, all(forms)?)?.into_any()),
            Self::Tuple(forms, Some(named)) => named.bind(py).call1(PyTuple::new(py, all(forms)?)?),
            Self::List(forms) => Ok(PyList::new(py, all(forms)?)?.into_any()),
            Self::Dict(items) => {
                let dict = PyDict::new(py);
                items
                    .iter()
                    .try_for_each(|(key, form)| dict.set_item(key, form.fill(py, view)?))?;
                Ok(dict.into_any())
            }
        }
    }
}

/// Objects to bring to the device together.
pub(crate) struct Set {
    form: Structure,
    /// The distinct objects, sorted by address. Their views are locked in that order.
    members: Vec<(Py<Stored>, Access)>,
}

impl Set {
    pub(crate) fn new(gpu: &Arc<Gpu>, value: &Bound<'_, PyAny>, writes: &Writes) -> PyResult<Self> {
        let mut found = Vec::new();
        let form = Structure::of(value, 0, &mut found)?;
        if !found.iter().all(|stored| Arc::ptr_eq(stored.get().gpu(), gpu)) {
            return Err(invalid("an object belongs to another runtime; ask that one for it"));
        }
        found.sort_unstable_by_key(Py::as_ptr);
        found.dedup_by_key(|stored| stored.as_ptr());
        let with_access = |stored: Py<Stored>| {
            let is_written = match writes {
                Writes::All(all) => *all,
                Writes::Only(chosen) => chosen.contains(&stored.as_ptr().addr()),
            };
            (stored, if is_written { Access::Write } else { Access::Read })
        };
        Ok(Self { form, members: found.into_iter().map(with_access).collect() })
    }

    pub(crate) fn is_written(&self) -> bool {
        self.members.iter().any(|(_, access)| *access == Access::Write)
    }

    /// The members with this access and their indices, in the order of their creation, so that a
    /// scan's plan does not depend on addresses.
    fn members_with(&self, access: Access) -> Vec<(usize, &Stored)> {
        let chosen = self.members.iter().enumerate().filter(|(_, member)| member.1 == access);
        let mut chosen = Vec::from_iter(chosen.map(|(place, (stored, _))| (place, stored.get())));
        chosen.sort_unstable_by_key(|(_, stored)| stored.number);
        chosen
    }

    pub(crate) fn request(&self) -> Request {
        let shared = self.members_with(Access::Read).into_iter().map(|(_, it)| it.bytes.shared());
        let unique = self.members_with(Access::Write).into_iter().map(|(_, it)| it.bytes.unique());
        (shared.collect(), unique.collect())
    }

    /// A view of each member. `acquire` gives the guards of [`Self::request`].
    pub(crate) fn views(&self, acquire: impl FnOnce() -> Result<Guards>) -> Result<Vec<Buffer>> {
        let mut locked = Vec::from_iter(self.members.iter().map(|(it, _)| it.get().lock_views()));
        let (shared, unique) = acquire()?;
        let mut guards =
            Vec::from_iter(shared.iter().map(Guard::Read).zip(self.members_with(Access::Read)));
        guards.extend(unique.iter().map(Guard::Write).zip(self.members_with(Access::Write)));
        guards.sort_unstable_by_key(|(_, (place, _))| *place);
        guards.into_iter().zip(&mut locked).map(|((guard, _), views)| views.add(guard)).collect()
    }

    pub(crate) fn acquire(&self, gpu: &Gpu) -> Result<Vec<Buffer>> {
        self.views(|| gpu.runtime.storage().acquire(self.request(), &gpu.work).wait())
    }

    /// Puts [`Self::views`] in the form that the objects came in.
    pub(crate) fn arrange<'py>(
        &self,
        py: Python<'py>,
        views: Vec<Buffer>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let views = views.into_iter().map(|it| Bound::new(py, it)).collect::<PyResult<Vec<_>>>()?;
        self.form.fill(py, &|stored| {
            let place = self.members.partition_point(|(it, _)| it.as_ptr() < stored.as_ptr());
            views[place].clone().into_any()
        })
    }
}
