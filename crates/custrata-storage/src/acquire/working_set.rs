//! Lists of objects, and the guards that they turn into.

use crate::Lend;
use crate::manager::{Lease, Want};
use crate::objects::{Guard, Sealed};

/// The place of guards that GPU work uses.
#[derive(Debug)]
pub enum OnDevice {}

/// The place of guards that are slices.
#[derive(Debug)]
pub enum OnHost {}

/// An object that is wanted for reading; see [`Stored::shared`](crate::Stored::shared).
#[derive(Clone, Debug)]
pub struct Shared<O>(pub(crate) O);

/// An object that is wanted for writing; see [`Stored::unique`](crate::Stored::unique).
#[derive(Clone, Debug)]
pub struct Unique<O>(pub(crate) O);

/// Objects to acquire together: a [`Shared`] or a [`Unique`], or a tuple (of up to 8), array or
/// vector of working sets. The trait is sealed.
pub trait WorkingSet<Place>: Sealed {
    /// The guards, in the same shape.
    type Guards;

    #[doc(hidden)]
    fn wants<'a>(&'a self, wants: &mut Vec<Want<'a>>);

    /// Takes a lease for each want, in order.
    #[doc(hidden)]
    fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> Self::Guards;
}

macro_rules! single {
    ($set:ident, $guard:ident) => {
        impl<O> Sealed for $set<O> {}

        impl<O: Lend<Place>, Place> WorkingSet<Place> for $set<O> {
            type Guards = O::$guard;

            fn wants<'a>(&'a self, wants: &mut Vec<Want<'a>>) {
                wants.push(Want { handle: &self.0.0, is_unique: O::$guard::IS_UNIQUE });
            }

            fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> O::$guard {
                Guard::new(leases.next().unwrap_or_else(|| unreachable!("each want has a lease")))
            }
        }
    };
}

single!(Shared, Guard);
single!(Unique, GuardMut);

impl<W> Sealed for Vec<W> {}

impl<W: WorkingSet<Place>, Place> WorkingSet<Place> for Vec<W> {
    type Guards = Vec<W::Guards>;

    fn wants<'a>(&'a self, wants: &mut Vec<Want<'a>>) {
        self.iter().for_each(|set| set.wants(wants));
    }

    fn guards(&self, leases: &mut dyn Iterator<Item = Lease>) -> Self::Guards {
        self.iter().map(|set| set.guards(leases)).collect()
    }
}

impl<W, const N: usize> Sealed for [W; N] {}

impl<W: WorkingSet<Place>, Place, const N: usize> WorkingSet<Place> for [W; N] {
    type Guards = [W::Guards; N];

    fn wants<'a>(&'a self, wants: &mut Vec<Want<'a>>) {
        self.iter().for_each(|set| set.wants(wants));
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

            fn wants<'a>(&'a self, wants: &mut Vec<Want<'a>>) {
                let ($first, $($rest),*) = self;
                $first.wants(wants);
                $($rest.wants(wants);)*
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
