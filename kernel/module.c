/* jax_dataloader.images._kernel: checks what Python hands over, and then paints without the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { LONGEST_SIDE = 1 << 28 }; /* So that no place along an axis overflows an int */

static PyObject *py_read_header(PyObject *module, PyObject *file) {
    char *data;
    Py_ssize_t size;
    Header header;
    if (PyBytes_AsStringAndSize(file, &data, &size)) return NULL;
    if (!read_header((const uint8_t *)data, size, &header)) Py_RETURN_NONE;
    return Py_BuildValue("iii", header.height, header.width, header.orientation);
}

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool within(double value, double low, double high) { return value >= low && value <= high; } /* NaN is not */

static bool check_batch(const Py_buffer *out, Py_ssize_t count) {
    const Py_ssize_t *shape = out->shape;
    if (out->ndim != 5 || out->itemsize != 1 || shape[0] != count || !shape[1] || (shape[4] != 1 && shape[4] != 3))
        return refuse("out must be bytes of shape (pictures, windows, height, width, 1 or 3)");
    for (Py_ssize_t axis = 4, step = 1; axis > 1; step *= shape[axis--])
        if (!within(shape[axis], 1, LONGEST_SIDE) || (shape[axis] > 1 && out->strides[axis] != step))
            return refuse("Each image in out must be contiguous, and not empty");
    return true;
}

static bool check_windows(const Py_buffer *windows, const Py_buffer *out) {
    Py_ssize_t count = out->shape[0] * out->shape[1];
    if (strcmp(windows->format, "d") || windows->len != count * (Py_ssize_t)sizeof(Window))
        return refuse("windows must be float64 of shape (pictures, windows, 7)");
    for (const Window *each = windows->buf; count--; each++)
        if (!within(each->top, -1, LONGEST_SIDE) || !within(each->left, -1, LONGEST_SIDE) ||
            !within(each->height, 0, LONGEST_SIDE) || !within(each->width, 0, LONGEST_SIDE) ||
            !within(each->rows, 1, out->shape[2]) || !within(each->columns, 1, out->shape[3]))
            return refuse("A window lies outside its picture, or does not fit out");
    return true;
}

/* `view` keeps the picture's memory alive until it is released. */
static bool take_picture(PyObject *item, int channels, Py_buffer *view, Picture *picture) {
    Header *header = &picture->header;
    int is_file;
    if (!PyArg_ParseTuple(item, "y*iiip", view, &header->height, &header->width, &header->orientation, &is_file))
        return false;
    picture->data = view->buf;
    picture->size = view->len;
    picture->is_file = is_file;
    if (!within(header->height, 1, LONGEST_SIDE) || !within(header->width, 1, LONGEST_SIDE) ||
        !within(header->orientation, 1, 8) ||
        (!is_file && picture->size != (uint64_t)header->height * header->width * channels))
        return refuse("A picture's height, width or orientation does not fit its data");
    return true;
}

/* Returns the places of the files that were not decoded, or NULL with an exception set. */
static PyObject *paint_all(Painter *painter, const Picture *pictures, const Window *windows, const Py_buffer *out) {
    Py_ssize_t count = out->shape[0], views = out->shape[1];
    Outcome *outcomes = malloc((count + 1) * sizeof *outcomes);
    if (!outcomes) return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t i = 0; i < count; i++) {
        uint8_t *images = (uint8_t *)out->buf + i * out->strides[0];
        outcomes[i] = paint(painter, &pictures[i], windows + i * views, views, images, out->strides[1]);
    }
    release_painter(painter);
    PyEval_RestoreThread(thread);

    PyObject *places = PyList_New(0);
    for (Py_ssize_t i = 0; places && i < count; i++) {
        if (outcomes[i] == PAINTED) continue;
        PyObject *place = outcomes[i] == NO_MEMORY ? PyErr_NoMemory() : PyLong_FromSsize_t(i);
        if (!place || PyList_Append(places, place)) Py_CLEAR(places);
        Py_XDECREF(place);
    }
    free(outcomes);
    return places;
}

static PyObject *py_paint(PyObject *module, PyObject *arguments) {
    PyObject *items, *given_windows, *given_out, *result = NULL;
    int cubic, plain = false;
    if (!PyArg_ParseTuple(arguments, "O!OOp|p", &PyList_Type, &items, &given_windows, &given_out, &cubic, &plain))
        return NULL;
    Py_ssize_t count = PyList_Size(items);
    Py_buffer windows = {0}, out = {0}, *views = calloc(count + 1, sizeof *views);
    Picture *pictures = calloc(count + 1, sizeof *pictures);
    if (!views || !pictures) PyErr_NoMemory();
    bool ready = views && pictures && !PyObject_GetBuffer(given_out, &out, PyBUF_STRIDES | PyBUF_WRITABLE) &&
                 !PyObject_GetBuffer(given_windows, &windows, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) &&
                 check_batch(&out, count) && check_windows(&windows, &out);
    for (Py_ssize_t i = 0; ready && i < count; i++) {
        PyObject *item = PyList_GetItem(items, i);
        ready = item && take_picture(item, (int)out.shape[4], &views[i], &pictures[i]);
    }
    if (ready) {
        Painter painter = {.height = (int)out.shape[2], .width = (int)out.shape[3], .channels = (int)out.shape[4]};
        painter.cubic = cubic;
        painter.loops = plain ? &plain_loops : fastest_loops();
        result = paint_all(&painter, pictures, windows.buf, &out);
    }
    for (Py_ssize_t i = 0; views && i < count; i++) PyBuffer_Release(&views[i]);
    PyBuffer_Release(&windows);
    PyBuffer_Release(&out);
    free(views);
    free(pictures);
    return result;
}

static PyObject *py_jpeg_version(PyObject *module, PyObject *nothing) { return PyLong_FromLong(jpeg_version()); }

static PyMethodDef functions[] = {
    {"read_header", py_read_header, METH_O,
     "read_header(file): the stored height, width and orientation of a JPEG that `paint` can decode, or None."},
    {"paint", py_paint, METH_VARARGS,
     "paint(pictures, windows, out, cubic, plain=False): write the windows of each picture in `out`.\n\n"
     "A picture is (data, height, width, orientation, is_file). `plain` leaves AVX2 out.\n"
     "Returns the places of the files that libjpeg found fault with."},
    {"jpeg_version", py_jpeg_version, METH_NOARGS, "The version of libjpeg-turbo, as 2001005 for 2.1.5."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
