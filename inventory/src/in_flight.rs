//! Several calls at a time, so that this program works while a daemon does.

use futures_util::{StreamExt, stream};

/// Few enough that a scan does not keep containerd or systemd from their other callers.
const CALLS: usize = 8;

/// The results, in the order of the items.
pub async fn each<T, F: Future>(
    items: impl IntoIterator<Item = T>,
    call: impl FnMut(T) -> F,
) -> Vec<F::Output> {
    stream::iter(items).map(call).buffered(CALLS).collect().await
}
