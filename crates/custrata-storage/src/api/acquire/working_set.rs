//! Lists of objects, and the guards that they turn into.

use crate::api::objects::{Guard, Sealed, Shared, Unique};
use crate::engine::{AccessRequest, Lease};
use crate::{Lend, Stored};

impl<T> Unique<Stored<T>> {
    /// For a holder that will write every element, so that nothing is uploaded or read. The guard
    /// has the old elements if they were there already, and otherwise zeros. Until it is granted,
    /// the object keeps its value.
    pub fn overwriting(self) -> Self {
        Self(self.0, true)
    }
}

/// Objects to acquire together: a [`Shared`] or a [`Unique`], or a tuple (of up to 8), array or
/// vector of working sets. The trait is sealed.
pub trait WorkingSet<Place>: Sealed + Send + Sync {
    /// The guards, in the same shape.
    type Guards;

    #[doc(hidden)]
    fn requests<'a>(&'a self, requests: &mut Vec<AccessRequest<'a>>);

    /// Takes a lease for each request, in order.
    #[doc(hidden)]
    fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> Self::Guards;
}

macro_rules! single {
    ($set:ident, $guard:ident, $overwrites:expr) => {
        impl<O> Sealed for $set<O> {}

        impl<O: Lend<Place>, Place> WorkingSet<Place> for $set<O> {
            type Guards = O::$guard;

            fn requests<'a>(&'a self, requests: &mut Vec<AccessRequest<'a>>) {
                let mut request = AccessRequest::new(&self.0.0, O::$guard::IS_UNIQUE);
                request.member.overwrites = $overwrites(self);
                requests.push(request);
            }

            fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> O::$guard {
                Guard::next(leases)
            }
        }
    };
}

single!(Shared, Guard, |_| false);
single!(Unique, GuardMut, |it: &Self| it.1);

impl<W> Sealed for Vec<W> {}

impl<W: WorkingSet<Place>, Place> WorkingSet<Place> for Vec<W> {
    type Guards = Vec<W::Guards>;

    fn requests<'a>(&'a self, requests: &mut Vec<AccessRequest<'a>>) {
        requests.reserve(self.len());
        self.iter().for_each(|set| set.requests(requests));
    }

    fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> Self::Guards {
        self.iter().map(|set| set.guards(leases)).collect()
    }
}

impl<W, const N: usize> Sealed for [W; N] {}

impl<W: WorkingSet<Place>, Place, const N: usize> WorkingSet<Place> for [W; N] {
    type Guards = [W::Guards; N];

    fn requests<'a>(&'a self, requests: &mut Vec<AccessRequest<'a>>) {
        self.iter().for_each(|set| set.requests(requests));
    }

    fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> Self::Guards {
        self.each_ref().map(|set| set.guards(leases))
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Sealed for ($first, $($rest),*) {}

        #[allow(non_snake_case)]
        impl<Place, $first: WorkingSet<Place>, $($rest: WorkingSet<Place>),*> WorkingSet<Place>
            for ($first, $($rest),*)
        {
            type Guards = ($first::Guards, $($rest::Guards),*);

            fn requests<'a>(&'a self, requests: &mut Vec<AccessRequest<'a>>) {
                let ($first, $($rest),*) = self;
                $first.requests(requests);
                $($rest.requests(requests);)*
            }

            fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> Self::Guards {
                let ($first, $($rest),*) = self;
                ($first.guards(leases), $($rest.guards(leases)),*)
            }
        }

        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);
