"""Writes the NumPy fixtures: the same 20 samples in the forms that people save."""

import numpy as np

x = np.arange(20 * 12).reshape(20, 12) % 251
y = np.arange(20) % 2
table = np.column_stack([x, y])

np.save("table.npy", table.astype("float64"))
np.save("table_fortran.npy", np.asfortranarray(table.astype("int16")))
np.save("table_big_endian.npy", table.astype(">f4"))
np.save("table_half.npy", table.astype("float16"))
np.savez_compressed("named.npz", X=x.astype("uint8"), y=y)
np.savez("unnamed.npz", x.astype("int32"), y.astype("bool"))
np.savez_compressed("one_hot.npz", features=x, labels=np.eye(2)[y])
np.savez_compressed("strings.npz", data=x, target=y.astype(str), target_names=np.array(["a", "b"]))
images = x.reshape(20, 2, 3, 2).astype("uint8").repeat(3, axis=1)
np.savez_compressed("channels_last.npz", x_train=np.asfortranarray(images[:14]), y_train=y[:14], x_test=images[14:], y_test=y[14:, None])
np.savez_compressed("objects.npz", x=x, y=y.astype(object))
