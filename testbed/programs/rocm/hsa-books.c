/* Calls every HSA entry point of the catalog that the null GPU can serve, and keeps books. */
// cc: -Wno-deprecated-declarations
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <hsa/hsa_ext_image.h>

#include "../books.h"

/* Newer than the headers, and null where the release lacks them. */
#define WEAK __attribute__((weak)) hsa_status_t
WEAK hsa_amd_vmem_handle_create(hsa_amd_memory_pool_t, size_t, int, uint64_t, uint64_t *);
WEAK hsa_amd_vmem_handle_release(uint64_t);

static hsa_agent_t cpu, gpu;
static hsa_amd_memory_pool_t host_pool, device_pool;

static hsa_status_t note_agent(hsa_agent_t agent, void *unused)
{
    (void)unused;
    hsa_device_type_t type;
    REQUIRE(!hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    *(type == HSA_DEVICE_TYPE_GPU ? &gpu : &cpu) = agent;
    return HSA_STATUS_SUCCESS;
}

static hsa_status_t first_pool(hsa_amd_memory_pool_t pool, void *found)
{
    *(hsa_amd_memory_pool_t *)found = pool;
    return HSA_STATUS_INFO_BREAK;
}

static void signals_and_queues(void)
{
    hsa_signal_t plain, extended;
    hsa_queue_t *hard, *soft;
    DO(hsa_signal_create, 1, 0, NULL, &plain);
    made("hsa_signal", 0);
    DO(hsa_amd_signal_create, 1, 0, NULL, 0, &extended);
    made("hsa_signal", 0);
    DO(hsa_queue_create, gpu, 64, HSA_QUEUE_TYPE_MULTI, NULL, NULL, 0, 0, &hard);
    made("hsa_queue", 0);
    DO(hsa_soft_queue_create, (hsa_region_t){ host_pool.handle }, 64, HSA_QUEUE_TYPE_MULTI, 1, plain, &soft);
    made("hsa_queue", 0);
    audit("signals and queues");
    DO(hsa_queue_destroy, hard);
    ended("hsa_queue", 0);
    DO(hsa_signal_destroy, extended);
    ended("hsa_signal", 0);
}

static void memory(void)
{
    void *pooled[3], *plain[2], *seen_by_gpu, *pages = aligned_alloc(4096, 8 * 4096);
    for (int i = 0; i < 3; i++) {
        DO(hsa_amd_memory_pool_allocate, i ? device_pool : host_pool, 1001 << i, 0, &pooled[i]);
        made("hsa_memory", 1001 << i);
    }
    for (int i = 0; i < 2; i++) {
        DO(hsa_memory_allocate, (hsa_region_t){ host_pool.handle }, 9001 << i, &plain[i]);
        made("hsa_memory", 9001 << i);
    }
    DO(hsa_amd_memory_lock, pages, 4096, &gpu, 1, &seen_by_gpu);
    made("hsa_registered_memory", 4096);
    DO(hsa_amd_memory_lock_to_pool, pages + 4096, 3 * 4096, &gpu, 1, host_pool, 0, &seen_by_gpu);
    made("hsa_registered_memory", 3 * 4096);
    audit("memory");

    DO(hsa_amd_memory_pool_free, pooled[0]);
    DO(hsa_memory_free, pooled[1]);
    DO(hsa_amd_memory_pool_free, plain[0]);
    DO(hsa_memory_free, plain[1]);
    for (int i = 0; i < 2; i++) {
        ended("hsa_memory", 1001 << i);
        ended("hsa_memory", 9001 << i);
    }
    DO(hsa_amd_memory_unlock, pages);
    ended("hsa_registered_memory", 4096);
    audit("either free ends either kind");
}

static void virtual_memory(void)
{
    const long size = 2 << 20;
    uint64_t handle;
    if (!hsa_amd_vmem_handle_create || !TRY(hsa_amd_vmem_handle_create, device_pool, size, 0, 0, &handle))
        return;
    made("hsa_virtual_memory", size);
    audit("virtual memory");
    DO(hsa_amd_vmem_handle_release, handle);
    ended("hsa_virtual_memory", size);
}

static void images_and_samplers(void)
{
    const hsa_ext_image_descriptor_t square = {
        .geometry = HSA_EXT_IMAGE_GEOMETRY_2D, .width = 64, .height = 64,
        .format = { HSA_EXT_IMAGE_CHANNEL_TYPE_UNORM_INT8, HSA_EXT_IMAGE_CHANNEL_ORDER_RGBA },
    };
    const hsa_ext_sampler_descriptor_t nearest = { 0 };
    hsa_ext_image_t image;
    hsa_ext_sampler_t sampler;
    void *pixels;
    DO(hsa_amd_memory_pool_allocate, device_pool, 1 << 21, 0, &pixels);
    made("hsa_memory", 1 << 21);
    DO(hsa_ext_image_create, gpu, &square, pixels, HSA_ACCESS_PERMISSION_RW, &image);
    made("hsa_image", 0);
    DO(hsa_ext_image_create_with_layout, gpu, &square, pixels, HSA_ACCESS_PERMISSION_RW,
       HSA_EXT_IMAGE_DATA_LAYOUT_LINEAR, 256, 0, &image);
    made("hsa_image", 0);
    DO(hsa_ext_sampler_create, gpu, &nearest, &sampler);
    made("hsa_sampler", 0);
    audit("images and samplers");
    DO(hsa_ext_image_destroy, gpu, image);
    ended("hsa_image", 0);
    DO(hsa_ext_sampler_destroy, gpu, sampler);
    ended("hsa_sampler", 0);
}

static void executables(void)
{
    hsa_executable_t old, new;
    DO(hsa_executable_create, HSA_PROFILE_BASE, HSA_EXECUTABLE_STATE_UNFROZEN, NULL, &old);
    made("hsa_executable", 0);
    DO(hsa_executable_create_alt, HSA_PROFILE_BASE, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, NULL, &new);
    made("hsa_executable", 0);
    DO(hsa_executable_destroy, old);
    ended("hsa_executable", 0);
}

int main(void)
{
    setenv("NULLGPU_KFD_MINOR", "15", 1);
    for (int i = 0; i < 2; i++)
        REQUIRE(called("hsa_init", !hsa_init()));
    REQUIRE(!hsa_iterate_agents(note_agent, NULL));
    hsa_amd_agent_iterate_memory_pools(cpu, first_pool, &host_pool);
    hsa_amd_agent_iterate_memory_pools(gpu, first_pool, &device_pool);

    signals_and_queues();
    memory();
    virtual_memory();
    images_and_samplers();
    executables();
    REQUIRE(called("hsa_shut_down", !hsa_shut_down()));
    audit("a shutdown that is not the last");
    REQUIRE(!hsa_shut_down());
    for (struct account *a = accounts; a->resource; a++)
        ended_in_bulk(a->resource);
    audit("the last shutdown");
    puts("done");
}
