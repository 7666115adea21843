// An internal header of CANN. Some of its operators include it, and use nothing from it.
#pragma once
