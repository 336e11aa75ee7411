//! A library to preload, which counts a process's allocations and prints the count when it exits.
//! glibc's own libmemusage aborts if another thread frees something during the exit.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

static COUNT: AtomicU64 = AtomicU64::new(0);

macro_rules! counted {
    ($($name:ident as $inner:ident($($argument:ident: $kind:ty),*);)*) => {$(
        unsafe extern "C" {
            fn $inner($($argument: $kind),*) -> *mut c_void;
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> *mut c_void {
            COUNT.fetch_add(1, Ordering::Relaxed);
            // SAFETY: it is the function that the caller meant, under its other name.
            unsafe { $inner($($argument),*) }
        }
    )*};
}

counted! {
    malloc as __libc_malloc(size: usize);
    calloc as __libc_calloc(count: usize, size: usize);
    realloc as __libc_realloc(old: *mut c_void, size: usize);
}

extern "C" fn report() {
    eprintln!("allocations: {}", COUNT.load(Ordering::Relaxed));
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report;
